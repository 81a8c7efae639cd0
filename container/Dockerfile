# Adds the node agent and a job's requirements to any base that has python3 (3.10+) and torch (2.2+).
# `orchestrator push` builds this. By hand, from the root of the checkout:
#
#   docker build -f container/Dockerfile --build-arg BASE_IMAGE=my/pytorch .
#
# Nothing goes under /opt/ml, which SageMaker hides behind its own mounts.
ARG BASE_IMAGE=763104351884.dkr.ecr.us-east-1.amazonaws.com/pytorch:2.13-cu133-amzn2023-sagemaker

# A stage of its own, so that the image keeps the base's USER.
FROM ${BASE_IMAGE} AS agent
USER root
COPY orchestrator/contract /agent/orchestrator/contract
COPY orchestrator/diagnosis /agent/orchestrator/diagnosis
COPY orchestrator/node /agent/orchestrator/node
RUN touch /agent/orchestrator/__init__.py \
    && echo "from orchestrator.node.entrypoint import main; raise SystemExit(main())" > /agent/__main__.py \
    && python3 -m zipapp /agent --python "/usr/bin/env python3" --output /orchestrator-node \
    && chmod 755 /orchestrator-node

FROM ${BASE_IMAGE}
# A distribution's own Python refuses pip otherwise, both here and when the node checks the requirements.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
# The heavy layer comes first, so that a change to the agent does not rebuild it. The job's code is never baked in.
ARG REQUIREMENTS_FOLDER=container/requirements
ARG REQUIREMENTS_FILE=requirements.txt
COPY ${REQUIREMENTS_FOLDER} /opt/orchestrator/requirements
RUN cd /opt/orchestrator/requirements \
    && if ! grep -Eq '^[[:space:]]*[^#[:space:]]' "./${REQUIREMENTS_FILE}"; then \
        echo "no requirements"; \
    elif [ -f install_project.py ]; then \
        PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 \
            python3 install_project.py "./${REQUIREMENTS_FILE}" --without-project --keep-build-tools; \
    elif ! python3 -c "import pip" 2>/dev/null && command -v uv; then \
        uv pip install --no-cache --python "$(command -v python3)" -r "./${REQUIREMENTS_FILE}"; \
    else \
        python3 -m pip install --no-cache-dir -r "./${REQUIREMENTS_FILE}"; \
    fi

COPY --from=agent /orchestrator-node /usr/local/bin/orchestrator-node
ARG BASE_IMAGE
LABEL orchestrator.base-image=${BASE_IMAGE}
# Exec form, so that the agent is PID 1 and receives SageMaker's SIGTERM.
ENTRYPOINT ["orchestrator-node"]
CMD ["train"]
