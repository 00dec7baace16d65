# Keylane and one project. From the root of this repository:
#   docker build -f deploy/Dockerfile --build-context project=../shop -t shop .
FROM python:3.12-slim-bookworm

# Keylane's extras, separated by commas:
# avro, bedrock, browser, faust, json-schema, msk, otel, protobuf, temporal.
ARG EXTRAS=""
RUN case "$EXTRAS" in *browser*) \
        apt-get update \
        && apt-get install --yes --no-install-recommends chromium fonts-dejavu-core \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac
RUN --mount=target=/source pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

RUN useradd --uid 10001 --user-group --create-home keylane \
    && install --directory --owner keylane --group keylane /project /artifacts
WORKDIR /project

# Hidden files are left out: .env and .keylane hold secrets.
RUN --mount=from=project,target=/source \
    cp --recursive /source/* . \
    && find . -mindepth 1 -name '.*' -prune -exec rm -rf {} + \
    && chown --recursive keylane:keylane . \
    && if [ -f requirements.txt ]; then pip install --no-cache-dir -r requirements.txt; fi

USER 10001:10001
ENV KEYLANE_HTTP_ADDRESS=0.0.0.0:8470 KEYLANE_ARTIFACTS=/artifacts
EXPOSE 8470
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/readyz')"]
ENTRYPOINT ["keylane"]
CMD ["run"]
