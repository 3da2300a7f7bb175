# triton-npu on CANN's Ubuntu image, which has the toolkit and NNAL. docs/ascend.md shows how to run it.
# CHIP is 910b for the A2, a3, or 310p.
ARG CHIP=910b
ARG CANN=9.1.0
FROM ascendai/cann:${CANN}-${CHIP}-ubuntu22.04-py3.12

ARG TORCH=2.10.0
ARG TORCH_NPU=2.10.0.post4
# Needed on x86-64, where the default torch is a CUDA build: the index of PyTorch's CPU builds.
ARG PIP_EXTRA_INDEX_URL

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m pip install --no-cache-dir "torch==${TORCH}" \
    && python3 -c "import sys, torch; sys.exit(torch.version.cuda and 'This is a CUDA build of torch: set PIP_EXTRA_INDEX_URL.')"

COPY . /src
RUN python3 -m pip install --no-cache-dir "torch==${TORCH}" "torch-npu==${TORCH_NPU}" "/src[server,ascend]" \
    && rm -rf /src

EXPOSE 8000 8001 8002
# A sourced script sees the caller's arguments, so the command's are put aside first.
ENTRYPOINT ["bash", "-c", "words=(\"$@\"); set --; source /usr/local/Ascend/ascend-toolkit/set_env.sh; source /usr/local/Ascend/nnal/atb/set_env.sh; exec triton-npu \"${words[@]}\"", "bash"]
CMD ["serve", "--host", "0.0.0.0"]
