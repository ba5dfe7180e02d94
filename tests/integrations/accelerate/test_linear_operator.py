"""linear_operator's installed test cases under the switch. It leaves only the operators to us."""

import unittest

import pytest
from linear_operator import operators
from linear_operator.test.linear_operator_test_case import LinearOperatorTestCase

import trimat_cutlass as tc
from tests.support.switch import factor, positive


def dense(*batch):
    return operators.DenseLinearOperator(positive(*batch, 5).requires_grad_())


def factored(*batch):
    return operators.CholLinearOperator(
        operators.TriangularLinearOperator(factor(*batch, 5).requires_grad_())
    )


def evaluated(operator):
    if isinstance(operator, operators.DenseLinearOperator):
        return operator.tensor
    return operator.root.to_dense() @ operator.root.to_dense().mT


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "batch"), [(dense, ()), (dense, (3,)), (factored, (2,))])
def test_its_cases_pass(make, batch, switched):
    class Case(LinearOperatorTestCase, unittest.TestCase):
        seed = 0
        should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = make is dense

        def create_linear_op(self):
            return make(*batch)

        def evaluate_linear_op(self, operator):
            return evaluated(operator)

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
    taken = handle.report().taken
    assert {"bmm" if batch else "mm", "cholesky_solve", "linalg_solve_triangular"} <= set(taken)
