"""A minimum acceptance rate for fuzz tests, which would otherwise pass if every input were refused."""

import functools

import pytest


def require_acceptance(minimum_fraction):
    """Decorate a Hypothesis test, above `@given`, whose body returns whether its input was accepted and checked."""

    def decorate_test(test):
        run_example, outcomes = test.hypothesis.inner_test, []

        @functools.wraps(run_example)
        def record_outcome(*arguments, **keywords):
            outcomes.append(bool(run_example(*arguments, **keywords)))

        test.hypothesis.inner_test = record_outcome

        @functools.wraps(test)
        def run_test(*arguments, **keywords):
            outcomes.clear()
            test(*arguments, **keywords)
            if sum(outcomes) < minimum_fraction * len(outcomes):
                pytest.fail(f"Accepted {sum(outcomes)} of {len(outcomes)} inputs; expected {minimum_fraction:.0%}.")

        return run_test

    return decorate_test
