"""Train on a cluster through the library: what ``daskelm train --checkpoint`` does.

    python scripts/batch_train.py DATA MODEL --target price --scheduler tls://scheduler:8786

Run it again after an interruption, and it resumes.
"""

import argparse

import dask
from distributed import Client

from daskelm import ELMRegressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a path or URL that every worker can read")
    parser.add_argument("model", help="where to save the model")
    parser.add_argument("--scheduler", required=True, help="the cluster's address")
    parser.add_argument("--target", default="y", help="the column or the array to predict")
    parser.add_argument("--neurons", type=int, help="for a plain ELM, and not the best model")
    arguments = parser.parse_args()

    model = ELMRegressor(arguments.neurons, random_state=0)
    checkpoint = {"daskelm.checkpoint": f"{arguments.model}.checkpoint"}
    # The certificates come from Dask's configuration.
    with Client(arguments.scheduler) as client, dask.config.set(checkpoint):
        client.submit(int).result(timeout=600)  # waits for a worker, and wakes an adaptive cluster
        model.fit(arguments.data, arguments.target)
    model.save(arguments.model)
    print(model.summary())


if __name__ == "__main__":
    main()
