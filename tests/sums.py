"""Quick runs on a few sums. The built-in task has 8,100, and encoding them takes half of such a run."""

from tests import support

SUMS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(10, 30) for b in range(10, 25)]
FEW_SUMS = SUMS[::5]  # 54 to train on, and 6 held out
MANY_HELD_OUT = {"data": SUMS[::3], "eval_data": SUMS[1::3] + SUMS[2::3], "eval_problems": 200}


def train(model, out, **settings):
    return support.train(model, out, **{"data": FEW_SUMS} | settings)


def resume(out, **settings):
    return support.resume(out, **{"data": FEW_SUMS} | settings)
