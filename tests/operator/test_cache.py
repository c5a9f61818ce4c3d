from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.resources import Metadata
from breakeven_operator.cache import Cache, Key, version_of
from breakeven_operator.kinds import MODEL_LABEL, POD, SERVED_MODEL, Owner

KEY = Key(POD, "space", "pod")


def pod(version, model="a"):
    metadata = {"namespace": "space", "name": "pod", "resourceVersion": str(version)}
    return {"metadata": {**metadata, "labels": {MODEL_LABEL: model}}, "spec": {"containers": []}}


def pods_of(cache, model):
    return cache.pods(Owner.of(SERVED_MODEL, Metadata(name=model, namespace="space")))


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["a", "b", None]), min_size=1, max_size=8), st.randoms())
def test_news_in_any_order_and_told_twice_leaves_the_latest_state(history, random):
    cache = Cache(lambda *_: None)
    news = list(enumerate(history, 1)) * 2
    random.shuffle(news)

    for version, model in news:
        if model:
            cache.put(POD, pod(version, model))
        else:
            cache.remove(KEY, version)

    for model in "ab":
        expected = [len(history)] if model == history[-1] else []
        assert list(map(version_of, pods_of(cache, model))) == expected


def test_a_list_drops_what_it_lacks_unless_that_is_newer_or_elsewhere():
    heard = []
    cache = Cache(lambda _, body: heard.append(version_of(body)))
    cache.put(POD, pod(5))

    cache.keep_only(POD, "", set(), version=4)
    cache.keep_only(POD, "elsewhere", set(), version=6)
    assert cache.get(*KEY)

    cache.keep_only(POD, "", set(), version=6)
    assert not cache.get(*KEY)
    assert heard == [5, 5]
