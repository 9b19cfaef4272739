"""One fit of rows that are shared out among processes. Start it once in each:

python examples/across_hosts.py 127.0.0.1:7777 2 0 &
python examples/across_hosts.py 127.0.0.1:7777 2 1

The arguments are the address of process 0, the number of processes, and this one's index.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jaxlogreg as jlr

address, count, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address, count, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mine = np.loadtxt(Path(__file__).with_name("anes96.csv"), delimiter=",", skiprows=1)[index::count]
model = jlr.fit(mine[:, :-1], mine[:, -1], across_hosts=True)
print(f"process {index}, with {len(mine)} rows: intercept {model.intercept:.6f}")
