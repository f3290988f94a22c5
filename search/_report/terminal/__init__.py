"""Shows a sweep's progress and result: a live table on a terminal, and plain lines in a pipe."""

from search._report.terminal.closing import show_result
from search._report.terminal.lines import say, warn
from search._report.terminal.outlook import best_line, progress_line
from search._report.terminal.progress import ProgressDisplay
from search._report.terminal.summary import planned_cost, planned_metric, planned_trials, show_cost, show_plan
from search._report.terminal.table import format_table
from search._report.terminal.trial_table import show_trials

__all__ = [
    "ProgressDisplay",
    "best_line",
    "format_table",
    "planned_cost",
    "planned_metric",
    "planned_trials",
    "progress_line",
    "say",
    "show_cost",
    "show_plan",
    "show_result",
    "show_trials",
    "warn",
]
