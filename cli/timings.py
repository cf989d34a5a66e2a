"""What `opt bench` prints."""

from optimizer.report import Report
from optimizer.units import counted, format_size

from .terminal import show, show_table

_MOST_OPS = 10


def show_timings(measured: Report) -> None:
    threads = counted(measured["threads"], "thread") if measured["threads"] else "its default threads"
    shapes = ", ".join(f"{name} {shape}" for name, shape in measured["input_shapes"].items())
    show(f"{measured['runtime']} with {threads}" + f", on {shapes}" * bool(shapes), "")
    rows = [
        (
            each["model"],
            _time(each["latency_seconds"]["median"]),
            f"{_time(each['latency_seconds']['p10'])} to {_time(each['latency_seconds']['p90'])}",
            each["runs"],
            _time(each["load_seconds"]),
            _time(each["first_run_seconds"]),
            "unknown" if each["memory_bytes"] is None else format_size(each["memory_bytes"]),
        )
        for each in measured["models"]
    ]
    show_table(("Model", "Median", "Middle 80%", "Runs", "Loading", "First run", "Memory"), rows)
    if ratio := measured["ratio"]:
        spread = f"{ratio['p10']:.2f} to {ratio['p90']:.2f} in the middle 80% of the turns"
        show("", f"The second takes {ratio['median']:.2f} times as long as the first ({spread}).")
    for each in (each for each in measured["models"] if each["ops"]):
        show("", f"Where the time of {each['model']} goes:")
        ops = [(op["op"], op["count"], _time(op["seconds"]), f"{op['share']:.1%}") for op in each["ops"][:_MOST_OPS]]
        show_table(("Op", "Kernels", "Time", "Share"), ops)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
