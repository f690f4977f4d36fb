# One measurement of Julia's Distributed: `julia measure.jl CASE WORKERS SIZE`. It mirrors measure.py.
using Distributed

const REPEAT_SECONDS, ARRAY_REPEATS = 0.4, 7
const CASE, COUNT, SIZE = ARGS[1], parse(Int, ARGS[2]), parse(Int, ARGS[3])

report(name, value) = println("\nfigure $name $value")

function median_seconds(action, expected, least=1)
    times, stop = Float64[], time() + REPEAT_SECONDS
    while length(times) < least || time() < stop
        push!(times, @elapsed result = action())
        result == expected || error("a result was wrong")
    end
    sort(times)[length(times) ÷ 2 + 1]
end

# A Future's value stays on the worker until it is fetched, so tasks around remotecall_fetch are the quicker way.
calls(items) = fetch.([@async remotecall_fetch(identity, workers()[mod1(item, COUNT)], item) for item in items])
nap = seconds -> (Libc.systemsleep(seconds); seconds)  # `sleep` would add a millisecond

addprocs(COUNT; exeflags="--startup-file=no")
# Each case first runs small, so that compiling is not timed.
if CASE == "round-trip"
    trip() = remotecall_fetch(identity, 2, nothing)
    foreach(_ -> trip(), 1:20)
    report("round-trip", 1e6 * median_seconds(trip, nothing))
elseif CASE == "calls"
    calls(1:20)
    report("calls", SIZE / median_seconds(() -> calls(1:SIZE), 1:SIZE))
elseif CASE == "map"
    pmap(identity, 1:20)
    report("map", SIZE / median_seconds(() -> pmap(identity, 1:SIZE), 1:SIZE))
elseif CASE == "uneven"
    items = [fill(0.001, SIZE - SIZE ÷ 20); fill(0.1, SIZE ÷ 20)]
    pmap(nap, zeros(20))
    report("uneven", sum(items) / COUNT / median_seconds(() -> pmap(nap, items), items))
elseif CASE == "array"
    remotecall_fetch(identity, 2, ones(8))
    data = collect(1.0:SIZE ÷ 8)
    before = Sys.maxrss()
    report("array", SIZE / median_seconds(() -> remotecall_fetch(identity, 2, data), data, ARRAY_REPEATS) / 1e6)
    report("array-memory", (Sys.maxrss() - before) / SIZE)
elseif CASE == "idle"
    println("\nidle ", join([remotecall_fetch(getpid, id) for id in workers()], " "))
    flush(stdout)
    read(stdin)
elseif CASE == "script"
    calls(1:COUNT) == 1:COUNT || error("a result was wrong")
end
