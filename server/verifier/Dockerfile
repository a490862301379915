# The verifier, without torch. From the repository's root:
#
#   docker build -f server/verifier/Dockerfile --build-context tokenizers=PATH/tokenizers -t dipmark-verifier:0.3.0 .
#
# The key config's saved tokenizers are built in, because they are too large for a Kubernetes Secret.
FROM scratch AS tokenizers

FROM python:3.12-slim
RUN --mount=type=bind,target=/source pip install --no-cache-dir '/source[documents,verifier]'
COPY --from=tokenizers --chmod=755 / /etc/dipmark/tokenizers/

# The image holds no key. Unless one is mounted here, the verifier does not start.
ENV DIPMARK_CONFIG=/etc/dipmark/dipmark.toml
USER 65534:65534
EXPOSE 8100
ENTRYPOINT ["dipmark", "verifier"]
CMD ["--host", "0.0.0.0"]
