import os

# Before torch is imported: two test workers share two cores, and exactness needs one thread count.
os.environ["OMP_NUM_THREADS"] = "1"

from pathlib import Path

import pytest

pytest.register_assert_rewrite("helpers")
pytest_plugins = ["gpu_table"]


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    tests = Path(__file__).parent
    os.environ["STEADYTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(tests), str(tests.parent / "src")])
    os.environ.pop("HYDRA_FULL_ERROR", None)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def corpora():
    """A folder with ptb/, tinyshakespeare/, multi30k/, cola/, penguins/ and instructions/."""
    if not os.environ.get("STEADYTRAIN_DATA"):
        pytest.skip("needs the real corpora: make test-rest DATA=FOLDER")
    return Path(os.environ["STEADYTRAIN_DATA"])


@pytest.fixture
def chats():
    import chats  # transformers takes seconds to import, which only the tests of chat models should pay

    return chats
