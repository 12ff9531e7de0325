"""Faults on one supervisor for a long time, and what they leave behind: python -m bench.soak"""

import gc
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import anyio
import cyclopts
import numpy as np
import psutil

import prism
from prism.load import LoadTest
from prism.load_testing.faults import SLOW_SECONDS
from tests.support.tiny import Tiny

FAULTS = "kill,hang,cancel,deadline,slow"
WORK = {"sessions": 12, "think_time": "exp:2", "prompt_tokens": "8-40", "output_tokens": "40-200", "turns": "2-6"}
FLAT_MIB = 4  # the most that a process may grow by, from the first quarter's end


def holdings(supervisor: prism.Supervisor, elder: prism.Session) -> dict[str, float]:
    gc.collect()
    host, status = psutil.Process(), supervisor.status()
    processes = {"host": host, "loader": psutil.Process(status.loader_pid), "elder": psutil.Process(elder.pid)}
    # Anonymous pages, shared or not: a process's unique set moves with every fork that comes and goes.
    memory = {name: process.memory_info() for name, process in processes.items()}
    return {f"{name} MiB": round((info.rss - info.shared) / 2**20, 1) for name, info in memory.items()} | {
        "descriptors": sum(process.num_fds() for process in processes.values()),
        "processes": len(host.children(recursive=True)),
        "sessions": len(status.sessions),
        "budget bytes": status.memory_used,
    }


async def soak(model: Path, rounds: int, seconds: float, fault_rate: float) -> bool:
    counts: Counter[str] = Counter()
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    held = []
    # The elder lives through it all, so that an actor's own leaks show too.
    async with prism.Supervisor(model, threads=1) as supervisor, supervisor.session() as elder:
        first = await elder.complete("Once", max_tokens=50, seed=1)

        async def keep_talking() -> None:
            while True:
                reply = await elder.complete("Once", max_tokens=50, seed=1)
                counts.update(elder_replies=1, harmed=reply.token_ids != first.token_ids)
                await anyio.sleep(0.5)

        for seed in range(rounds):
            async with anyio.create_task_group() as group:
                group.start_soon(keep_talking)
                test = LoadTest(duration=seconds, warmup=0, faults=FAULTS, fault_rate=fault_rate, seed=seed, **WORK)
                report = await test.run(supervisor)
                group.cancel_scope.cancel()
            (level,) = report.levels
            counts.update(Counter(fault.kind for fault in level.faults) + Counter(level.outcomes))
            counts.update(
                faults=report.faults_injected, harmed=report.bystanders_harmed, checked=report.replies_checked
            )
            counts.update(failed_rounds=not report.passed or bool(level.errors))
            spans = [(one.due, one.due + one.total_secs) for one in level.requests if one.is_bystander]
            for fault in level.faults:
                over = fault.at + (fault.recover_secs or SLOW_SECONDS)
                counts.update(
                    faults_beside_a_running_reply=any(start < over and fault.at < end for start, end in spans)
                )
                for name in ("notice_secs", "stop_secs", "recover_secs"):
                    times[fault.kind, name] += [value] if (value := getattr(fault, name)) is not None else []
            for problem in (*report.problems, *level.error_examples.values()):
                print(problem)
            del test, report, level, spans
            await elder.complete("Once", max_tokens=50, seed=1)
            await anyio.sleep(0.5)  # for the spares to be forked
            held.append(holdings(supervisor, elder))
            print(f"round {seed + 1}: {counts['faults']} faults, {counts['harmed']} harmed, {held[-1]}", flush=True)
    print(dict(counts), "\n| Milliseconds | Median | 99th percentile | Worst | Samples |\n|---|---|---|---|---|")
    for (kind, name), values in sorted(times.items()):
        if values:
            cells = " | ".join(f"{1000 * value:.1f}" for value in np.percentile(values, [50, 99, 100]))
            print(f"| {kind}: {name.removesuffix('_secs')} | {cells} | {len(values)} |")
    settled = held[len(held) // 4]
    leaks = [name for name, last in held[-1].items() if last - settled[name] > (FLAT_MIB if "MiB" in name else 0)]
    left = psutil.Process().children(recursive=True)
    print(f"grew: {leaks or 'nothing'}; processes left: {len(left)}")
    return not (counts["harmed"] or counts["failed_rounds"] or leaks or left)


def main(model: Path | None = None, *, rounds: int = 20, seconds: float = 60, fault_rate: float = 1.25) -> None:
    """Each round is a load test with its solo check. The default model is tiny, so that most time goes on faults."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        passed = anyio.run(soak, model or Tiny().write(Path(folder) / "tiny.gguf"), rounds, seconds, fault_rate)
    print(f"{'passed' if passed else 'FAILED'} in {(time.monotonic() - began) / 60:.1f} minutes")
    sys.exit(not passed)


if __name__ == "__main__":
    cyclopts.run(main)
