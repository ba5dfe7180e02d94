"""linear_operator's installed test cases under the switch. It leaves only the operators to us."""

import unittest

import pytest

import trimat_cutlass as tc
from tests.support.switch import factor, needs_linear_operator, positive


@pytest.mark.exhaustive
@needs_linear_operator
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("is_factored", "batch"), [(False, ()), (False, (3,)), (True, (2,))])
def test_its_cases_pass(is_factored, batch, switched):
    from linear_operator.operators import CholLinearOperator, DenseLinearOperator, TriangularLinearOperator
    from linear_operator.test.linear_operator_test_case import LinearOperatorTestCase

    class Case(LinearOperatorTestCase, unittest.TestCase):
        seed = 0
        should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = not is_factored

        def create_linear_op(self):
            if is_factored:
                return CholLinearOperator(TriangularLinearOperator(factor(*batch, 5).requires_grad_()))
            return DenseLinearOperator(positive(*batch, 5).requires_grad_())

        def evaluate_linear_op(self, operator):
            return operator.root.to_dense() @ operator.root.to_dense().mT if is_factored else operator.tensor

    names = unittest.TestLoader().getTestCaseNames(Case)

    def failures():
        result = unittest.TestResult()
        with switched:
            unittest.TestSuite(map(Case, names)).run(result)
        return {case.id().rpartition(".")[2]: text for case, text in (*result.errors, *result.failures)}

    without = failures()
    with tc.accelerate() as handle:
        assert {name: text for name, text in failures().items() if name not in without} == {}
    assert len(without) <= len(names) // 10, without  # some may assume the CPU
    assert {"bmm" if batch else "mm", "cholesky_solve", "linalg_solve_triangular"} <= set(
        handle.report().taken
    )
