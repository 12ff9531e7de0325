"""The kernels' own tests, on an emulated ARM64. They show what NEON computes, and nothing of its speed."""

import pytest

from prism.kernels.cpu.targets import X86
from tests.support import arm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000), pytest.mark.skipif(not X86, reason="they run natively")]
PROBE = "from prism.kernels.cpu.targets import choose_target; print(choose_target().name)"


def test_the_dot_product_is_used_only_where_the_cpu_has_it():
    assert [arm.run("-c", PROBE, cpu=cpu).stdout for cpu in ("neoverse-n1", "cortex-a72")] == ["neon\n", "portable\n"]


@pytest.mark.parametrize(
    "chosen",
    [
        "neon and test_any_rows and (Q1_0 or PTQ1_0 or Q8_0 or Q4_K or Q6_K or IQ4_NL or IQ2_XXS or BF16)",
        "neon and (vocabulary or (overflow and (Q1_0 or Q8_0 or Q6_K)) or (seven and q8) or (exact and PTQ1_0))",
        "portable and test_any_rows and (Q8_0 or Q4_K)",
    ],
)
def test_the_kernels(chosen):
    files = [f"tests/kernels/test_{name}.py" for name in ("vocabulary", "products", "passes")]
    result = arm.run("-m", "pytest", "-q", "-n0", "--timeout=1000", *files, "-k", chosen)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout
