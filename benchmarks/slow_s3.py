"""A rows-to-columns load on 2 ranks, from MinIO behind a proxy that adds 30 ms to each request."""

from functools import partial

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import zshard
from benchmarks.measure import RANKS, Result, in_turn, medians, speeds
from benchmarks.timings import time_load
from benchmarks.workloads import Workload
from tests import services
from tests.proxy import Proxy
from tests.ranks import run_ranks


def _for_s3fs(port):
    client = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
    return {"key": services.KEY, "secret": services.SECRET, "client_kwargs": client}


def _loads(rank, name, direct, slow, rounds):
    url = f"s3://{services.BUCKET}/{name}"
    rows, columns = Workload(name, 0, filled=True), Workload(name, 1)
    for layout in ("plain", "packed"):
        zshard.save_sharded(
            f"{url}/{layout}",
            rows.state,
            layout=layout,
            storage_options=services.s3_options(direct),
        )
    dcp.save(
        rows.state, storage_writer=FsspecWriter(f"{url}/dcp", sync_files=False, **_for_s3fs(direct))
    )
    ours = partial(
        zshard.load_sharded, state=columns.state, storage_options=services.s3_options(slow)
    )
    loaders = {
        "plain": partial(ours, f"{url}/plain"),
        "packed": partial(ours, f"{url}/packed"),
        "DCP": lambda: dcp.load(
            columns.state, storage_reader=FsspecReader(f"{url}/dcp", **_for_s3fs(slow))
        ),
    }
    return in_turn(
        {key: partial(time_load, columns, load) for key, load in loaders.items()}, rounds
    )


def run(folder, options):
    if services.find_minio() is None:
        yield Result("S3", "skipped, since there is no minio server; run 'make tools'")
        return
    with services.minio(folder) as port, Proxy(port, latency=0.03) as proxy:
        for name in options.workloads:
            times = run_ranks(RANKS, _loads, name, port, proxy.port, options.rounds or 3)[0]
            yield medians(what := f"{name}: rows to columns from S3", times)
            for layout in ("plain", "packed"):
                yield from speeds(what, times, {"DCP": 3}, ours=layout)
