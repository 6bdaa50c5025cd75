"""Let nbval run the MyST notebooks against their recorded outputs."""

import contextlib
import gc
import os
import re
from collections import defaultdict

from nbval.plugin import IPyNbCell, IPyNbFile, find_metadata_tags

from tools import literate, records
from tools.cells import ROOT, LiterateError, notebook_names, read
from tools.environment import GC_THRESHOLD, IN_PROCESS, LOOPBACK

os.environ.update(LOOPBACK | IN_PROCESS)
gc.set_threshold(GC_THRESHOLD)


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="save the notebooks' outputs")


def pytest_collect_file(file_path, parent):
    is_candidate = parent.config.option.nbval and file_path.suffix == ".md"
    if is_candidate and file_path in (ROOT / name for name in notebook_names()):
        return MystFile.from_parent(parent, path=file_path)


class MystFile(IPyNbFile):
    failed = False

    def collect(self):
        self.notebook_name = self.path.relative_to(ROOT).as_posix()
        self.nb = records.load(self.notebook_name, read(self.path))
        self.skip_compare += ("stderr",)
        for cell, line in zip(self.nb.cells, self.nb.metadata.source_map, strict=True):
            if cell.cell_type == "code":
                options = defaultdict(
                    bool, {"check": True}, **dict(find_metadata_tags(cell.metadata))
                )
                options["check"] &= not self.config.option.record
                yield MystCell.from_parent(
                    self, name=f"line {line}", cell_num=line, cell=cell, options=options
                )

    def teardown(self):
        super().teardown()
        if self.config.option.record and not self.failed:
            records.save(self.notebook_name, self.nb)


class MystCell(IPyNbCell):
    """A cell, numbered by the line of its opening fence."""

    def runtest(self):
        super().runtest()
        if self.config.option.record:
            self.cell.outputs, self.cell.execution_count = self.test_outputs, self.cell_num
        elif any(cell is self.cell for cell in records.unrecorded(self.parent.nb)):
            command = f"pytest --nbval --record {self.parent.notebook_name}"
            self.raise_cell_error(f"This example ran, but has no recorded output: {command}")

    def reportinfo(self):
        return self.path, self.cell_num - 1, f"{self.parent.notebook_name}:{self.cell_num}"

    def repr_failure(self, excinfo):
        """nbval's account, then the notebook line behind each frame in the package."""
        self.parent.failed = True
        lines = [re.sub(r"\x1b\[[\d;]*m", "", super().repr_failure(excinfo))]
        for frame in dict.fromkeys(re.findall(r"ascend_ref(?:/\w+)+\.py:\d+", lines[0])):
            with contextlib.suppress(LiterateError):
                lines.append(f"{frame} is {literate.where(frame)}")
        return "\n".join([f"In the cell at {self.reportinfo()[2]}", *lines])
