"""The driver's state follows its calls: settings of the interpreter and of libraries, and data in project modules.

In the driver, the `watcher` notices changes and describes them as a numbered `State`, which each call names. In a
runner or a job, the `Follower` brings the process to that state before the call. docs/state.md has the rules.
"""
