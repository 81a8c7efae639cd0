"""Turn a job file into a CreateTrainingJob request, a plan for the nodes, and the files to upload.

Start at `loading.py`, which reads the YAML into a `Job` with `spec/` and rejects mistakes with `checks/`. Then read
`assemble.py`, which turns that `Job` into a `Submission` with `request/`. Nothing here calls AWS.
"""
