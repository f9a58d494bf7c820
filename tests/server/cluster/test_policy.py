from hypothesis import given
from hypothesis import strategies as st

from formwork.server.cluster import policy as policy_module
from formwork.server.cluster.affinity import Affinity, cache_keys, find_owner
from formwork.server.cluster.policy import Policy

IDLE = {"a": 0, "b": 0, "c": 0}
RULES = "Answer as a clerk of the harbour office would. " * 10


def chat(*texts, schema=None):
    body = {"messages": [{"role": "user", "content": text} for text in texts]}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return Affinity(keys=cache_keys(body))


def policy_with(max_running=64, **sent):
    policy = Policy(max_running)
    for replica, affinity in sent.items():
        policy.record(replica, affinity)
    return policy


def test_a_new_request_goes_to_the_least_loaded():
    assert Policy(64).rank(chat(RULES), {"a": 3, "b": 1, "c": 2}) == ["b", "c", "a"]


def test_idle_replicas_share_new_requests():
    assert {Policy(64).rank(chat("Hello"), IDLE)[0] for _ in range(200)} == set(IDLE)


def test_a_schema_goes_where_it_was_compiled():
    policy = policy_with(a=chat("One", schema={"type": "array"}), b=chat("Two", schema={"type": "object"}))
    assert policy.rank(chat("Three", schema={"type": "object"}), {"a": 0, "b": 2, "c": 0})[0] == "b"


def test_a_conversation_goes_to_its_longest_prefix():
    mine, theirs = "Where is my crate? " * 20, "When is high tide? " * 20
    policy = policy_with(a=chat(RULES, theirs), b=chat(RULES, mine))
    assert policy.rank(chat(RULES, mine, "And now?"), {"a": 1, "b": 2, "c": 0}) == ["b", "a", "c"]


def test_text_shared_after_a_different_start_counts_for_nothing():
    assert not chat("A" + RULES).keys.keys() & chat("B" + RULES).keys.keys()


def test_a_long_prefix_outweighs_a_small_schema():
    schema = {"type": "object"}
    policy = policy_with(a=chat("Other", schema=schema), b=chat(RULES * 10))
    assert policy.rank(chat(RULES * 10, schema=schema), IDLE)[0] == "b"


def test_a_replica_far_busier_than_another_is_passed_over():
    policy = policy_with(a=chat(RULES))
    assert policy.rank(chat(RULES), {"a": 19, "b": 10})[0] == "a"
    assert policy.rank(chat(RULES), {"a": 20, "b": 10})[0] == "b"


def test_a_full_replica_is_passed_over_while_another_has_room():
    policy = policy_with(max_running=4, a=chat(RULES))
    assert policy.rank(chat(RULES), {"a": 4, "b": 3})[0] == "b"
    assert policy.rank(chat(RULES), {"a": 5, "b": 4})[0] == "a"


def test_an_earlier_response_is_followed_whatever_the_load():
    affinity = Affinity(owner="b", keys=chat(RULES).keys)
    assert policy_with(a=chat(RULES)).rank(affinity, {"a": 0, "b": 500}) == ["b"]


def test_any_replica_may_report_that_a_response_died_with_its_own():
    assert sorted(Policy(64).rank(Affinity(owner="gone"), IDLE)) == sorted(IDLE)


def test_replicas_that_left_and_old_keys_are_forgotten(monkeypatch):
    loads = {"a": 1, "b": 0}
    policy = policy_with(a=chat(RULES))
    policy.keep_only(["b"])
    assert policy.rank(chat(RULES), loads)[0] == "b"

    monkeypatch.setattr(policy_module, "REMEMBERED_KEYS", 8)
    policy.record("a", chat(RULES))
    assert policy.rank(chat(RULES), loads)[0] == "a"
    policy.record("a", chat("Something else. " * 100))
    assert policy.rank(chat(RULES), loads)[0] == "b"


def test_owner_is_read_from_references_only():
    assert find_owner({"previous_response_id": "resp_k3x9_00ff"}) == "k3x9"
    assert find_owner({"input": [{"type": "item_reference", "id": "msg_k3x9_00ff"}]}) == "k3x9"
    assert find_owner({"input": [{"id": "msg_k3x9_00ff"}]}) == "k3x9"
    assert find_owner({"input": [{"role": "assistant", "id": "msg_k3x9_00ff", "content": "Hi"}]}) is None
    assert find_owner({"previous_response_id": "resp_00ff"}) is None


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["id", "type", "role"]), inner),
    max_leaves=10,
)


@given(st.dictionaries(st.sampled_from(["input", "messages", "tools", "previous_response_id"]), json_values))
def test_a_malformed_body_still_finds_a_replica_to_refuse_it(body):
    assert Policy(64).rank(Affinity(find_owner(body), cache_keys(body)), IDLE)


def test_affinity_is_kept_apart_as_the_caches_are():
    def keys(tenant, user, cch="1", question="Where is my crate? " * 40):
        system = f"x-anthropic-billing-header: cc_version=2.1; cch={cch};\n{RULES}"
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return set(cache_keys({"messages": turns, "user": user, "tools": [{"name": "a"}]}, tenant))

    mine = keys("red", "ann")
    assert mine == keys("red", "ann", cch="2")
    assert not mine & keys("blue", "ann")
    right_guess, wrong_guess = mine & keys("red", "bob"), mine & keys("red", "bob", question="Tides? " * 99)
    assert right_guess == wrong_guess and 1 < len(right_guess) < len(mine)
