"""A worker's two processes. The supervisor owns the link and runs no user code; the runner runs one call at a time.

`start` is where a launch arrives. It forks a host's workers before any event loop exists; replacement runners are
spawned, as is everything on Windows. A supervisor dials all the coordinator's addresses at once (`connecting`). If none
answers in 1.5 s it also listens, and prints where. `settings` and every `everywhere` are a runner's first calls.
`posix` and `windows` have the same modules, and `system` chooses. `running`, `batches` and `seeds` also serve the
driver. A detached job's element supervises its runners with the same `process`, `board`, `watchdog` and `deaths`.

The two share a few numbers in memory, the `board`. The runner writes which call and item it is at, and its deadline. So
timeouts (`watchdog`), crash blame and the attribution of output cost no messages, and work while the GIL is held.

The supervisor writes an *epoch* there. Each call carries the epoch that the coordinator last heard, and a runner skips
those that are out of date, also between the items of a batch. A new epoch is thus the one way to take back unstarted
work: when a call overruns, on an interrupt, on a scheduler's warning, and when a runner dies. That lets the coordinator
send quick calls ahead, and guess large batches, without stranding work behind a slow one. Calls that are sent ahead
together share one time limit, so a run of slightly slow ones is taken back too. At `max_calls`, or on meeting a call
that needs a fresh runner, a runner says that it is *spent* and exits. It is replaced as after a crash, with nobody to
blame.

For a stack, a thread of the runner answers. If it cannot get the GIL in 0.5 s, the supervisor signals the runner, and
faulthandler writes the stack into the board's file. pdb runs in the runner, and each of its prompts is a request.

A local runner that keeps using channels gets a socket of its own for that, the `channel_line`.

`tracing` and `file_reads` note what each item of a stored map ran and read. `read_hooks` sees the files being opened.
"""
