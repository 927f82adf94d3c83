"""Progress bars with rate and time left, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.1f} {task.fields['unit']}/s" if speed else "")


@contextmanager
def show_progress(
    title: str, total: int | Callable[[], int | None], unit: str, completed_count: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. Off a terminal, only the final state is printed.

    A callable `total` is an estimate, which is read again at each advance.
    """
    get_total = total if callable(total) else lambda: total
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        _RateColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    # A part can take minutes, so the rate is averaged over far longer than rich's 30 s.
    with Progress(
        *columns, console=Console(stderr=True), speed_estimate_period=3600, redirect_stdout=False
    ) as progress:
        task = progress.add_task(title, total=get_total(), completed=completed_count, unit=unit)
        progress.advance(task, 0)
        yield lambda increment: progress.update(task, advance=increment, total=get_total())
