"""Transaction logs and partition types are honoured or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_close, format_ledger, run_cli

import collinea as cl

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["x", "y"])


@pytest.mark.parametrize(
    ("log_file", "message"),
    [
        ("_delta_log/00000000000000000000.json", r"polars\.scan_delta"),
        ("metadata/00001-5f2b-4c.metadata.json", r"polars\.scan_iceberg"),
        ("metadata/v2.metadata.json", r"polars\.scan_iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark"),
    ],
)
def test_fit_directory_with_transaction_log_is_refused(tmp_path, log_file, message):
    table_directory = tmp_path / "table"
    FRAME.assign(k=list("ab") * 15).to_parquet(table_directory, partition_cols=["k"])
    (table_directory / log_file).parent.mkdir()
    (table_directory / log_file).write_text("{}")
    files = sorted(table_directory.rglob("*.parquet"))
    for source in (table_directory, tmp_path, table_directory / "k=a", f"{tmp_path}/**/*.parquet", files):
        with pytest.raises(cl.InputError, match=message):
            cl.fit(source, "y")
    assert cl.fit(files[0], "y", stream=True).rows == 15


def test_fit_directory_with_unrelated_metadata_is_read(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / "survey.metadata.json").write_text("{}")
    assert cl.fit(tmp_path, "y").rows == 30


@pytest.mark.parametrize(
    ("writer", "levels"),
    [
        ("pandas", [3, 7, 20]),
        ("pyarrow", [3, 7, 20]),
        *((writer, ["01234", "02000", "10000"]) for writer in ("pandas", "polars", "csv")),
    ],
)
def test_fit_partition_key_of_codes_is_factor(tmp_path, writer, levels):
    frame, directory = FRAME.assign(k=pd.Categorical(levels * 10)), tmp_path / "data"
    if writer == "pandas":
        frame.astype({"k": str if isinstance(levels[0], str) else "category"}).to_parquet(
            directory, partition_cols=["k"]
        )
    elif writer == "pyarrow":
        table = pa.Table.from_pandas(frame)
        pq.write_to_dataset(table.replace_schema_metadata(), directory, partition_cols=["k"])
        pq.write_metadata(table.schema, directory / "_common_metadata")
    elif writer == "polars":
        pl.from_pandas(frame).cast({"k": pl.String}).write_parquet(directory, partition_by="k")
    else:
        for level, rows in frame.groupby("k"):
            (directory / f"k={level}").mkdir(parents=True)
            rows.to_csv(directory / f"k={level}" / "part.csv", index=False)
    model, expected = cl.fit(directory, "y"), cl.fit(frame, "y")
    assert set(model.design.levels["k"]) == set(map(str, levels))
    assert_close(model.predict(frame), expected.predict(frame))
    expected.save(tmp_path / "model.json")
    output = pl.read_csv(run_cli("predict", tmp_path / "model.json", directory).stdout.encode())
    assert_close(np.sort(output["prediction"]), np.sort(expected.predict(frame)))


def test_fit_numeric_partition_key_is_reported_only_if_undeclared(tmp_path):
    frame = FRAME.assign(k=[3, 7, 20] * 10)
    frame.to_parquet(tmp_path / "declared", partition_cols=["k"])
    pq.write_to_dataset(pa.Table.from_pandas(frame).replace_schema_metadata(), tmp_path / "bare", partition_cols=["k"])
    declared, bare = cl.fit(tmp_path / "declared", "y"), cl.fit(tmp_path / "bare", "y")
    assert declared.columns == bare.columns == ("x", "k")
    assert "categorical='k'" in format_ledger(bare)
    assert "categorical='k'" not in format_ledger(declared)
