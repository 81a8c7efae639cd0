"""What is sent for a job: the request, the plan and the uploads. Start at `submission.py`, then read `build.py`."""
