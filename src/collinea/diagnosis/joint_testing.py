"""Joint tests of columns whose coefficients cannot be interpreted individually."""

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rowspace import Estimability, RowSpace
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.inference.covariance import Covariance
from collinea.inference.joint import JointTest, compute_joint_test

_MAX_GROUPS, _MAX_COLUMNS = 30, 500


def run_joint_tests(
    diagnosis: Diagnosis, space: RowSpace, coefficients: FloatArray, covariance: Covariance
) -> dict[tuple[str, ...], JointTest]:
    """Test the uninterpretable columns of each collinear group, and the columns of each factor and curve.

    The result is keyed by the tested columns, and omits tests that have no p-value.
    """
    layout, unquotable, rare = diagnosis.layout, set(diagnosis.major_unquotable), set(diagnosis.rare)
    column_sets = [[name for name in group.columns if name in unquotable] for group in diagnosis.groups]
    column_sets = [
        column_set
        for column_set in column_sets
        if len(layout.get_variables(map(layout.find_column_index, column_set))) > 1
    ][:_MAX_GROUPS]
    column_sets += [
        list(layout.get_names(variable.columns))
        for variable in dict.fromkeys(layout.variable_by_column.values())
        if variable.kind != "number"
    ]
    # Sets with a separated or unreliable level are skipped: a test of the rest would be read as one of the whole
    # factor.
    tests, untestable = {}, set(diagnosis.get_columns_with_verdict("separated", "unreliable"))
    for columns in (
        tuple(name for name in column_set if name not in rare)
        for column_set in column_sets
        if untestable.isdisjoint(column_set)
    ):
        if 1 < len(columns) <= _MAX_COLUMNS:
            column_indices = np.array([layout.index_by_name[name] for name in columns])
            contrasts = 1.0 * (column_indices[:, None] == np.arange(len(coefficients) + 1))
            tests[columns] = compute_joint_test(
                columns, contrasts, coefficients[column_indices], covariance, Estimability(space)
            )
    return {columns: test for columns, test in tests.items() if test.p_value >= 0}
