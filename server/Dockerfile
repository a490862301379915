# From the repository's root:  docker build -f server/Dockerfile -t dipmark-vllm:0.3.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# Detection needs the key config's saved tokenizers, which are too large for a Kubernetes Secret. Serving
# alone does not. To build them into the image, add:  --build-context tokenizers=PATH/tokenizers
FROM scratch AS tokenizers

FROM ${VLLM_IMAGE}
# Leave out the extra `serve`, so that the image's own vLLM stays as it is.
RUN --mount=type=bind,target=/source uv pip install --system --no-cache /source
COPY --from=tokenizers / /etc/dipmark/tokenizers/
COPY server/one-gpu.yaml server/tensor-parallel.yaml /etc/vllm/

# The image holds no key. Unless one is mounted here, the server does not start.
ENV DIPMARK_CONFIG=/etc/dipmark/dipmark.toml
# Without a GPU, the server stops instead of falling back to the CPU.
ENV VLLM_TARGET_DEVICE=cuda
# Run as the user that vLLM's image provides. These variables let any other user in group 0 run it too.
ENV HOME=/home/vllm USER=vllm
WORKDIR /home/vllm
USER 2000:0
EXPOSE 8000
ENTRYPOINT ["dipmark", "serve"]
CMD ["--vllm-config", "/etc/vllm/one-gpu.yaml", "--host", "0.0.0.0"]
