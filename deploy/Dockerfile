# From the root of the checkout: docker build --file deploy/Dockerfile --tag rolloutd .

# Any image with Python 3.11 or later, its venv module, and sh.
ARG BASE=python:3.11-slim

FROM $BASE AS build
ARG EXTRAS=container,prime
# For a mirror, or for a build with no network: --no-index --find-links DIR
ARG PIP_OPTIONS=
RUN python3 -m venv /usr/local/lib/rolloutd
COPY . /source
# dumb-init comes as a wheel, so the base needs no particular package manager.
RUN /usr/local/lib/rolloutd/bin/pip install --no-cache-dir --disable-pip-version-check $PIP_OPTIONS \
        --constraint /source/constraints.txt "/source${EXTRAS:+[$EXTRAS]}" dumb-init==1.2.5.post1 \
    && install -m 644 /source/deploy/entrypoint.py /usr/local/lib/rolloutd/

FROM $BASE
RUN echo 'rolloutd:x:10001:10001::/var/lib/rolloutd:/bin/false' >>/etc/passwd \
    && echo 'rolloutd:x:10001:' >>/etc/group \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/rolloutd
COPY --from=build /usr/local/lib/rolloutd /usr/local/lib/rolloutd
ENV PATH=/usr/local/lib/rolloutd/bin:$PATH \
    ROLLOUTD_BIND=tcp://0.0.0.0:5000 \
    ROLLOUTD_HTTP=0.0.0.0:9090 \
    ROLLOUTD_STATE_DIR=/var/lib/rolloutd \
    ROLLOUTD_CONNECT=ipc:///var/lib/rolloutd/control
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 5000 9090
# http.client, since urllib would follow a proxy variable.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["python", "-I", "-S", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['ROLLOUTD_HTTP'].rpartition(':')[2])); \
c.request('GET', '/readyz'); r = c.getresponse(); print(r.read().decode()); raise SystemExit(r.status != 200)"]
STOPSIGNAL SIGTERM
# --single-child: signals go to the broker alone, which drains.
ENTRYPOINT ["dumb-init", "--single-child", "--", "python", "-P", "/usr/local/lib/rolloutd/entrypoint.py"]
CMD ["serve"]
