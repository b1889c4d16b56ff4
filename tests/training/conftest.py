import pytest

from tests.training.runs import write_inputs


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working folder, with run.yaml, its data and a key."""
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def refused(workspace, capsys):
    """Runs `ppdp train`, and checks that it gives one message that holds each of `words`."""
    from tests.training.runs import train

    def check(overrides, *words):
        capsys.readouterr()
        assert train(*overrides) == 2
        out, err = capsys.readouterr()
        assert not out and err.startswith("error: ") and err.count("\n") == 1, (out, err)
        assert all(word in err for word in words), err
        return err

    return check
