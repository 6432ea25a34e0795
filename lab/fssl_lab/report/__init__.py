"""Reports: one self-contained HTML page, with its tables beside it as CSV and Markdown."""

from pathlib import Path

from fssl_common.errors import RunFolderError
from fssl_lab.report.page import write_page
from fssl_lab.report.runs import comparison_section, run_sections
from fssl_lab.report.sweeps import sweep_section
from fssl_lab.sweeps.table import SWEEP_SUFFIX
from fssl_server.storage.run_folder import RunFolder


def write_report(folder: Path, out: Path) -> Path:
    """`folder` is a run, or holds sweeps, or holds runs. Returns the page."""
    if RunFolder(folder).header.exists() or RunFolder(folder).log.exists():
        sections = run_sections(RunFolder(folder))
    else:
        sections = [sweep_section(path, out) for path in sorted(folder.glob(f"*{SWEEP_SUFFIX}"))]
        if runs := [RunFolder(path) for path in sorted(folder.iterdir()) if RunFolder(path).header.exists()]:
            sections += [comparison_section(runs), *(s for run in runs for s in run_sections(run, run.path.name))]
    if not sections:
        hint = "For a folder of results, run their sweep with --results, and report on its --out."
        raise RunFolderError(f"{folder} is no run folder, and holds no sweep and no runs. {hint}")
    return write_page(folder.resolve().name, sections, out)
