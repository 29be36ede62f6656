import json

import numpy as np
import pytest
from released_models import DIRECTORY, SPECIFICATIONS, build_tables

import collinea as cl
from collinea.model.serialization import VERSION

SAVED_MODELS = [
    (name, version)
    for name, specification in SPECIFICATIONS.items()
    for version in range(specification.first_version, VERSION + 1)
]


@pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning")
@pytest.mark.parametrize(("name", "version"), SAVED_MODELS)
def test_load_model_of_each_format_version_predicts_as_it_did(tmp_path, name, version):
    path, table = DIRECTORY / f"{name}-{version}.json", build_tables(tmp_path)[SPECIFICATIONS[name].table_name]
    assert json.loads(path.read_text())["version"] == version
    expected = np.array(json.loads((DIRECTORY / f"predictions-{version}.json").read_text())[name], dtype=float)
    assert np.isfinite(expected).mean() > 0.9
    model = cl.load(path)
    model.save(tmp_path / "migrated.json")
    for copy in (model, cl.load(tmp_path / "migrated.json")):
        np.testing.assert_allclose(copy.predict(table), expected, rtol=1e-13)
