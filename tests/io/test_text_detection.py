"""Text files whose first bytes, quotes or encoding could be mistaken for something else."""

import bz2

import numpy as np
import pandas as pd
import pytest
from support import assert_close, format_ledger, write_data_file

import collinea as cl

VALUES = np.random.default_rng(0).normal(size=(12, 3)).round(2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["PAR1", "PAR10", "PK", "BZh", "BZh9", "$FL2", "$FL3"])
def test_fit_first_name_equal_to_magic_number_is_read_as_text(tmp_path, name, stream):
    text = pd.DataFrame(VALUES, columns=[name, "z", "y"]).to_csv(index=False)
    for content in (text, bz2.compress(text.encode())):
        model = cl.fit(path := write_data_file(tmp_path, content), "y", stream=stream)
        assert model.columns == (name, "z")
        assert_close(model.predict(path), cl.fit(VALUES[:, :2], VALUES[:, 2]).predict(VALUES[:, :2]))


@pytest.mark.parametrize(
    ("delimiter", "names"),
    [
        (",", ['size "large" , in', 'pipe 5"']),
        (",", ["'," + '" ,|', "z"]),
        (",", ["|p", 'b\t"\\\'\\\\q"']),
        (";", ["|b1'\"'1q\"", "||ab"]),
        (";", ['"1" ;|"q"', "z"]),
    ],
)
def test_fit_quotes_in_pandas_header_keep_names(tmp_path, delimiter, names):
    path = write_data_file(tmp_path, pd.DataFrame(VALUES[:4], columns=[*names, "y"]).to_csv(index=False, sep=delimiter))
    assert cl.fit(path, "y").columns == tuple(names)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("encoding", "labels"), [("cp1251", ("Москва", "Казань")), ("gbk", ("北京", "上海"))])
def test_fit_legacy_encoding_is_reported_unless_given(tmp_path, encoding, labels, stream):
    text = "city,y\n" + "".join(f"{labels[index % 2]},{index}\n" for index in range(12))
    path = write_data_file(tmp_path, text.encode(encoding))
    ledger_text = format_ledger(cl.fit(path, "y", stream=stream))
    assert "the encoding cp1252 was assumed" in ledger_text
    assert "encoding=" in ledger_text
    for model in (cl.fit(path, "y", encoding=encoding, stream=stream), cl.fit(write_data_file(tmp_path, text), "y")):
        assert set(model.design.levels["city"]) == set(labels)
        assert "encoding" not in format_ledger(model)


def test_fit_target_name_in_legacy_encoding_error_names_encoding(tmp_path):
    path = write_data_file(tmp_path, "x,цена\n1,2\n2,5\n4,4\n".encode("cp1251"))
    with pytest.raises(cl.InputError, match=r"cp1252 was assumed.*encoding="):
        cl.fit(path, "цена")
