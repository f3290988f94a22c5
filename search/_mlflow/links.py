"""Addresses of pages in MLflow's UI. Importing this does not import MLflow.

A page is the part of an address from its `#`, so it is a link within the UI wherever that is served.
"""

from urllib.parse import quote, urlencode

from search._mlflow.location import Store

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 5000


def experiments_page() -> str:
    return _page("experiments")


def runs_page(experiment: str, **facets: str) -> str:
    return _page(f"experiments/{experiment}/runs", **facets)


def run_page(experiment: str, run_id: str) -> str:
    return _page(f"experiments/{experiment}/runs/{run_id}")


def table_page(experiment: str, parent_id: str) -> str:
    """The table of a sweep's trials, in the view that is saved under the id of its parent run."""
    return runs_page(experiment, viewStateShareKey=parent_id)


def charts_page(experiment: str, parent_id: str) -> str:
    return runs_page(experiment, viewStateShareKey=parent_id, compareRunsMode="CHART")


def compare_url(store: Store, experiment: str, parent_id: str) -> str:
    """Returns the address of the charts: on the tracking server, or else where `yolosweep ui` serves by default."""
    root = store.public_uri.rstrip("/") if store.is_server else f"http://{LOOPBACK}:{DEFAULT_PORT}"
    return f"{root}/{charts_page(experiment, parent_id)}"


def _page(path: str, **query: str) -> str:
    # Without `workflowType`, MLflow opens its pages for language models, which show no runs.
    return f"#/{path}?{urlencode({'workflowType': 'machine_learning', **query}, quote_via=quote)}"
