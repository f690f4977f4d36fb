"""What a stored result depended on, in the terms that the script, the workers and the coordinator share.

The script fills a catalogue (`workers.store.uses`), and a worker makes a trace of each item (`workers.worker.tracing`).
"""
