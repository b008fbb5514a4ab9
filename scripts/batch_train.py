"""Train on a cluster through the library: what ``daskelm train --checkpoint`` does.

    python scripts/batch_train.py DATA.zarr MODEL --scheduler tls://scheduler:8786

Run it again after an interruption, and it resumes.
"""

import argparse

import dask
import zarr
from distributed import Client

from daskelm import ELMRegressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a zarr group with the arrays X and y")
    parser.add_argument("model", help="where to save the model")
    parser.add_argument("--scheduler", required=True, help="the cluster's address")
    parser.add_argument("--neurons", type=int, default=1000)
    arguments = parser.parse_args()

    group = zarr.open_group(arguments.data, mode="r")
    model = ELMRegressor(arguments.neurons, random_state=0)
    checkpoint = {"daskelm.checkpoint": f"{arguments.model}.checkpoint"}
    # The certificates come from Dask's configuration.
    with Client(arguments.scheduler) as client, dask.config.set(checkpoint):
        client.submit(int).result(timeout=600)  # waits for a worker, and wakes an adaptive cluster
        model.fit(group["X"], group["y"])
    model.save(arguments.model)
    print(f"alpha {model.alpha_:.3g}, leave-one-out RMSE {model.loss_path_.min() ** 0.5:.4g}")


if __name__ == "__main__":
    main()
