"""The script's own client, with id 1. It owns the cluster, and has the project's code, the terminal and the output.

`driver` runs a call itself if it is for id 1, or if there never was a worker. `local` is the driver whose coordinator
is a thread of the same process, so requests and calls are passed as they are. When one quick call is all that is going
on, its caller borrows the loop's turn and does the I/O itself, while signal handlers wait. It polls for up to 0.4 ms
before it sleeps, unless that has lately lost it the processor. A supervisor on Linux polls too, while its messages come
that close together. So in a long run of such calls, each worker gets 64 in a row.

`code` answers workers' questions about modules and snapshots. `output` shows and stores what they print, and hands log
records and warnings, which come as marked lines in a runner's standard error, to the script's handlers. `terminal`
serves a worker's debugger. `report` and `notebook_table` show what the run has used, and what a group is doing.
"""
