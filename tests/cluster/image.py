"""The product's image, built from the Dockerfile and loaded into the cluster."""

import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.cluster.harness.host import CHECKOUT, call, lock

REPOSITORY = "localhost/poll-pipeline"
DEBIAN_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Image(NamedTuple):
    repository: str
    tag: str

    def __str__(self):
        return f"{self.repository}:{self.tag}"


def build_flags(base):
    # pip must trust what this machine trusts, which may include a mirror's authority.
    authorities = ssl.get_default_verify_paths().cafile or DEBIAN_CA_BUNDLE
    inputs = f"--build-arg=BASE_IMAGE={base}", f"--volume={authorities}:{DEBIAN_CA_BUNDLE}:ro"
    return "--isolation=chroot", "--layers", "--pull-never", *inputs


def build_image(cluster, source=CHECKOUT):
    """Layers are cached, and the tag names the content, so runs that share the cluster keep their own image."""
    flags = build_flags(cluster.base_image())
    with lock("product-image"), tempfile.TemporaryDirectory() as scratch:
        id_file, archive = Path(scratch, "id"), Path(scratch, "image.tar")
        call("buildah", "bud", *flags, f"--iidfile={id_file}", source)
        image_id = id_file.read_text().removeprefix("sha256:")
        image = Image(REPOSITORY, f"test-{image_id[:12]}")
        if str(image) not in cluster.on_node("ctr", "--namespace=k8s.io", "images", "list", "--quiet"):
            call("buildah", "push", "--quiet", image_id, f"docker-archive:{archive}:{image}")
            cluster.load(archive)
    return image
