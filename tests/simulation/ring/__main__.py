"""Prints the figures in docs/benchmarks.md."""

from poll_pipeline.settings import Settings
from tests.simulation.ring.faults import FAULTS
from tests.simulation.ring.trial import run_trial

_SEEDS = 200

settings = Settings()
outcomes = [run_trial(seed, settings) for seed in range(_SEEDS)]
print("fault       runs  right  nobody named  another named  false alarm named")
for fault in FAULTS:
    runs = [outcome for outcome in outcomes if outcome.fault == fault]
    print(
        f"{fault:10}{len(runs):6}{sum(run.right for run in runs):7}{sum(not run.named for run in runs):14}"
        f"{sum(bool(run.named - {run.faulty}) for run in runs):15}"
        f"{sum(run.false_alarm in run.named for run in runs):19}"
    )
