"""What SageMaker does for a job, simulated on this machine. `local` and `compose` add only how their nodes run.

Start with `backend.py`, the client's side. It starts `supervisor.py`, which runs the nodes through `job.py`. The two
processes share nothing but the run's folder, `folder.py`.
"""
