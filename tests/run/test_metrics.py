import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppdp.errors import CheckpointError
from ppdp.run.metrics import MetricsLog, read_metrics, rows_until


def log_steps(path, resumed_step, last_step, loss=1.5, trackers=()):
    log = MetricsLog(path, rows_until(path, resumed_step), trackers)
    for step in range(resumed_step + 1, last_step + 1):
        log.write({"step": step, "eval_loss": loss, "epsilon": float("inf")})
    log.close()


@given(st.integers(-1, 4), st.integers(0, 45))
def test_a_resume_leaves_no_repeated_or_torn_line(tmp_path_factory, resumed_step, torn_bytes):
    path = tmp_path_factory.mktemp("run") / "metrics.jsonl"
    log_steps(path, -1, 5)
    os.truncate(path, path.stat().st_size - torn_bytes)
    log_steps(path, resumed_step, 7, loss=2.5)
    expected = [{"step": step, "eval_loss": 1.5 + (step > resumed_step), "epsilon": "inf"} for step in range(8)]
    assert [json.loads(line) for line in path.read_text().splitlines()] == read_metrics(path) == expected


def test_reading_skips_what_is_not_a_row(tmp_path):
    path = tmp_path / "metrics.jsonl"
    assert read_metrics(path) == []
    path.write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\n\0\0\xff\n[1]\n{"step": "x"}\n{"step": 2}\n{"step": 3')
    assert read_metrics(path) == [{"step": 1}, {"step": 2}]
    os.truncate(path, 1 << 30)
    with pytest.raises(CheckpointError, match="1 MiB"):
        read_metrics(path)
