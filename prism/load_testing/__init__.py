"""The load tester. Users import it from `prism.load`.

A `LoadTest` (`tester`) checks its options into a `LoadPlan` (`plan`), and measures one *level* of load after another.
For each level, a `Driver` sends the conversations of the `Workload` to a `Target`, which is a supervisor or a server,
while an `Injector` (`faults`) disturbs some of the requests. `solo` then checks the replies, and `measures` turns the
timings into the figures of the `Report`, which `tables`, `charts` and `files` present.
"""
