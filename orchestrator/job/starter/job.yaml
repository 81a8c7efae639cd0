# yaml-language-server: $$schema=$schema
# Rehearse with:  orchestrator submit $job_file --on local
# Then run it:    orchestrator submit $job_file
name: $name
# The folder that is sent to every node, less what .gitignore and .orchestratorignore list.
source: $source
$requirements

instance: ml.g4dn.xlarge      # one GPU each; a node starts one rank per GPU
nodes: 2
max_runtime: 1h               # SageMaker stops the job after this long
# spot: true                  # much cheaper, for a script that resumes from its checkpoints
checkpoints: {sync: agent}    # uploads only complete checkpoints; needs boto3 in the image, which AWS's has
# relaunch: 3                 # go on in a new job after a lost node, a GPU fault or no capacity
# budget: 100                 # US dollars of instance time for the whole run
# notify: sns                 # after `orchestrator setup --supervisor --email ADDRESS`

# inputs:
#   train: s3://bucket/prefix/    # or a local folder; the script finds it at $${inputs.train}

# Each entry reaches the script as --key value.
hyperparameters: {}

# What each rank runs, under orchestrator's torchrun by default. Save the model in $${model_dir}, which is also
# $$SM_MODEL_DIR, and checkpoints in $${checkpoint_dir}, which is also $$ORCHESTRATOR_CHECKPOINT_DIR.
train: $train
$launcher

# resume: {from: "last*.pt", args: "--resume $${checkpoint}"}    # added to train when there is such a checkpoint
# finalize: python export.py $${checkpoint_dir}/best.pt          # once, after every rank has finished
# metrics: {loss: 'loss=([0-9.e+-]+)'}                          # read from rank 0's lines
# local: {inputs: {train: ./sample}}                            # overrides for --on local and --on compose
