import sys

import fsspec
import pytest

from hdtrain.object_store import failures
from hdtrain.object_store.failures import StoreError, patiently, store_errors
from tests.support.store import use_environment


def listed(url):
    return fsspec.url_to_fs(url)[0].ls(url)


def failure(url):
    with pytest.raises(StoreError) as raised, store_errors(url):
        listed(url)
    return raised.value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "mistyped-secret"}, "refuses access .* Check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "mistyped-key"}, "refuses access .* Check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no keys .* Set AWS_ACCESS_KEY_ID"),
    ],
)
def test_wrong_keys_are_named_and_last(bucket, monkeypatch, changes, message):
    use_environment(monkeypatch, changes)
    with pytest.raises(StoreError, match=f"{bucket.url}: .*{message}") as raised:
        patiently(bucket.url, lambda: listed(bucket.url))
    assert not raised.value.passing and "mistyped" not in str(raised.value)


def test_a_missing_bucket_scheme_or_package_is_named_and_lasts(bucket, monkeypatch):
    errors = [failure(f"{bucket.url}-typo/text"), failure("s4://name:hunter2@corpus/text")]
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    errors.append(failure(bucket.url))
    for error, words in zip(errors, ["no such bucket", "no scheme s4://", "pip install s3fs"], strict=True):
        assert words in str(error) and "hunter2" not in str(error) and not error.passing


def test_a_lost_connection_is_tried_again_for_a_while(bucket, proxy, hasty, monkeypatch, caplog):
    bucket.write("a.txt", "text")
    proxy.refusing = True
    error = failure(bucket.url)
    assert error.passing and "no connection" in str(error) and "AWS_ENDPOINT_URL" in str(error)

    def after_one_failure():
        proxy.refusing = "Trying again" not in caplog.text
        return listed(bucket.url)

    assert patiently(bucket.url, after_one_failure) == [f"{bucket.name}/a.txt"]
    proxy.refusing = True
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    with pytest.raises(StoreError, match="no connection"):
        patiently(bucket.url, lambda: listed(f"{bucket.url}-other"))
