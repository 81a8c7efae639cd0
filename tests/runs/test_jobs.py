from unittest.mock import Mock

from orchestrator.backends.base import Description, LogLine
from orchestrator.runs.run import Run


def test_a_run_has_the_logs_of_all_its_jobs_and_the_state_of_the_latest():
    backend = Mock()
    backend.describe = lambda job: Description(job, "failed" if job == "run" else "running", 0)
    backend.logs = lambda job, follow, **_: iter([LogLine("algo-1", 0, f"{job} {follow}")])
    run = Run("run", "local", backend)
    assert run.jobs.job_names == ["run"]

    run.jobs.job_names.append("second")
    assert (run.status().name, run.status().state) == ("run", "running")
    assert [line.text for line in run.logs(follow=True)] == ["run False", "second True"]
    run.stop()
    backend.stop.assert_called_once_with("second")
