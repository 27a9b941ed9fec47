"""How a gloo rank looks to the probes. A test holds these to a recording of a real job."""

from poll_pipeline.sample import Wait

# The cores of a rank that waits in a collective.
WAITING_CORES = 0.003
# The share of a working rank's CPU that goes on the collective, and so does not grow when the rank is slow.
COLLECTIVE_SHARE = 0.15
# The standard deviation of a rank's CPU rate about its peers', as a share of it. This one is a guess.
CPU_JITTER = 0.08
# The main thread comes first.
WAITING_THREADS = (Wait.FUTEX, Wait.POLL, Wait.FUTEX, Wait.FUTEX)
