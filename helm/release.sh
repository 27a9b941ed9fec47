#!/bin/sh
# The work of `make dist` and `make push`. Run it from the root of the checkout, with the target's name.
set -eu

target=$1
: "${PYTHON:?}" "${DIST:=dist}" "${ENGINE:=}" "${BUILD_ARGS:=}" "${REGISTRY:=}" "${PLAIN_HTTP:=}"
chart=helm/poll-pipeline

fail() {
    printf 'make %s: %s\n' "$target" "$1" >&2
    exit 2
}

has() {
    command -v "$1" >/dev/null
}

check_registry() {
    example="as in: make push REGISTRY=registry.example.com/team"
    REGISTRY=${REGISTRY%/}
    [ -n "$REGISTRY" ] || fail "name your registry, $example"
    case $REGISTRY in
    *[!a-z0-9._:/-]* | *//* | [!a-z0-9]* | */*:*) fail "REGISTRY must be a host and an optional path, in lower case and with no scheme, $example" ;;
    esac
    # Docker would take any other first word for an account on Docker Hub, and Helm for a host.
    case ${REGISTRY%%/*} in
    *.* | *:* | localhost) ;;
    *) fail "REGISTRY must start with a host, $example" ;;
    esac
    case $PLAIN_HTTP in
    "" | 0) PLAIN_HTTP= ;;
    1) ;;
    *) fail "PLAIN_HTTP must be 1 or 0" ;;
    esac
}

check_tools() {
    has helm || fail "helm is not on the PATH; install Helm 3.13 or newer"
    if [ -z "$ENGINE" ]; then
        # Those that need no daemon come first.
        for ENGINE in buildah podman docker ""; do has "$ENGINE" && break; done
        [ -n "$ENGINE" ] || fail "nothing on the PATH builds images; install buildah, podman or docker"
    fi
    has "$ENGINE" || fail "ENGINE names $ENGINE, which is not on the PATH"
}

build() {
    version=$(sed -n 's/^appVersion: "\(.*\)"/\1/p' $chart/Chart.yaml)
    image=localhost/poll-pipeline:$version
    "$PYTHON" -m hatchling build --target wheel --directory "$DIST"
    helm package $chart --destination "$DIST"
    # shellcheck disable=SC2086  # BUILD_ARGS holds several words.
    "$ENGINE" build --tag "$image" --iidfile "$scratch/id" $BUILD_ARGS .
    echo "Built the wheel and the chart in $DIST, and the image $image."
}

push() {
    repository=$REGISTRY/poll-pipeline
    # A tag that names the content makes an upgrade restart the pods, and their nodes pull it.
    tag=$version-$(sed 's/^sha256://' "$scratch/id" | cut -c1-12)
    # Docker has no such flag: its daemon's settings say which registries speak plain HTTP.
    case $ENGINE in *docker) insecure= ;; *) insecure=${PLAIN_HTTP:+--tls-verify=false} ;; esac
    for name in "$repository:$tag" "$repository:$version"; do
        "$ENGINE" tag "$image" "$name"
        "$ENGINE" push $insecure "$name"
    done
    cp -RL $chart "$scratch/chart"
    sed "/^image:/,/^[a-z]/ s|^  repository: .*|  repository: \"$repository\"|" \
        $chart/values.yaml >"$scratch/chart/values.yaml"
    # The tag is not among the values, where `helm upgrade --reuse-values` would keep the old one.
    helm package "$scratch/chart" --app-version "$tag" --destination "$scratch" >/dev/null
    # Beside the image, the chart would take its name and tag.
    helm push ${PLAIN_HTTP:+--plain-http} "$scratch"/*.tgz "oci://$REGISTRY/charts"
    echo "Pushed the image $repository:$tag, and a chart that runs it. To install:"
    echo "  helm install poll-pipeline oci://$REGISTRY/charts/poll-pipeline${PLAIN_HTTP:+ --plain-http} -n poll-pipeline --create-namespace"
}

[ "$target" = dist ] || check_registry
check_tools
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
build
[ "$target" = dist ] || push
