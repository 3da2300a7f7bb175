"""Fetching URLs. Every one of them leads to a server that the test has started."""

from urllib.parse import quote

import pytest

from npu_runtime import InvalidRequestError, UnsupportedRequestError
from npu_runtime.images.fetching import fetch_images
from npu_runtime.request_limits import RequestLimits
from tests.support.image_host import image_host
from tests.support.images import GREEDY, IMAGE_TOKEN, png, prompt_with

FILE = png(20, 20)
LIMITS = RequestLimits(max_image_bytes=2 * len(FILE))


@pytest.fixture
def host():
    with image_host(FILE) as server:
        yield server


def test_an_engine_fetches_only_from_listed_hosts(load_seeing, host):
    prompt = prompt_with(IMAGE_TOKEN, f"{host.url}/image.png")
    with pytest.raises(UnsupportedRequestError, match="'allowed_media_domains' lists no host"):
        load_seeing(enforce_eager=True).generate(prompt, GREEDY)
    assert not host.paths
    llm = load_seeing(enforce_eager=True, allowed_media_domains=host.address)
    fetched, given = llm.generate([prompt, prompt_with(IMAGE_TOKEN, FILE)], GREEDY)
    assert fetched.logprobs == given.logprobs


def test_redirects_and_odd_characters_within_the_list(host):
    urls = [f"{host.url}/to/{quote('/image')}", f"HTTP://{host.address}/image é?a=b c#part"]
    assert fetch_images(urls, ["127.0.0.1"], LIMITS) == dict.fromkeys(urls, FILE)
    assert host.paths[-1] == "/image%20%C3%A9?a=b%20c"


def test_nothing_leads_off_the_list(host):
    with image_host(FILE) as other:
        for url, message in [
            (f"{other.url}/image", "not in 'allowed_media_domains'"),
            (f"{host.url}/to/{quote(other.url + '/image')}", "not in 'allowed_media_domains'"),
            (f"{host.url}/to/{quote('//' + other.address + '/image')}", "not in 'allowed_media_domains'"),
            (f"{host.url}/to/{quote('ftp://' + other.address)}", "no valid http or https URL"),
            (f"http://{host.address}@{other.address}/image", "no user's name"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                fetch_images([url], [host.address], LIMITS)
        assert not other.paths


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["missing"], "the status 404"),
        (["loop"], "over 5 redirects"),
        (["large"], "'max_image_bytes'"),
        (["endless"], "'max_image_bytes'"),
        (["image1", "image2", "image3"], "'max_image_bytes'"),
    ],
    ids=str,
)
def test_a_bad_answer_is_refused(host, paths, message):
    with pytest.raises(InvalidRequestError, match=message):
        fetch_images([f"{host.url}/{path}" for path in paths], [host.address], LIMITS)


def test_a_host_that_drips_its_answer_is_cut_off(host):
    with pytest.raises(InvalidRequestError, match=r"in time; the server's limit 'max_fetch_seconds' is 0\.2"):
        fetch_images([f"{host.url}/slow"], [host.address], RequestLimits(max_fetch_seconds=0.2))
