"""A named cluster's own process: a coordinator that serves any number of scripts, and can follow one that has died.

The coordinator expects one driver, and `clients` stands for it: each call remembers its script, which gets that call's
output and questions. What must be answered with no script is left in advance, in `deposits`.

At a failover, `failover` reads the roster, has the managers `rejoin` their launches, and opens the same ports. The core
rebuilds groups and workers, and named work gives each worker the calls that it may still have. A supervisor finds the
successor, and their session counts afresh from the last whole frame that the dead one had not acknowledged. The core
sifts those frames, and learns which calls are running, unstarted or lost. The runner asks again what it may ask twice.
Each generation's tickets and keys are above the last one's, so nothing old is taken for new.
"""
