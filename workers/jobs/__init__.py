"""Detached jobs. docs/jobs.md describes them, and docs/api.md the folder through which their parts talk.

On a node: `element` (one allocation) supervises `items` (the user's calls), which imports the project through
`stored_code`. None of them imports the managers.
For the user: `registry` and `job`, over `submitting`, `history` (what the files say), `schedulers` (what the
scheduler says) and `status` (what both mean). `keeper` is the scheduler of LocalManager's jobs.
`storing` copies the code for a job. `revising` does so again for the same inputs, with `script` to find today's
version of what the script defined. `advice` is what the user is told unasked.
"""
