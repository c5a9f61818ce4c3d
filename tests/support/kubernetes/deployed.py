"""A ServedModel in a cluster, as a test sees it."""

from breakeven_operator.kinds import EVENT, POD, SERVED_MODEL
from tests.support.kubernetes.processes import eventually


class Deployed:
    def __init__(self, cluster, namespace, name, **spec):
        self.cluster, self.namespace, self.name, self.spec = cluster, namespace, name, spec
        self.path = SERVED_MODEL.path(namespace, name)

    def apply(self, **changes):
        self.spec |= changes
        metadata = {"name": self.name, "namespace": self.namespace}
        self.cluster.apply(SERVED_MODEL.new(metadata, spec=self.spec))
        return self

    def kubectl(self, *arguments):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments)

    def child(self, kind, suffix=None):
        return self.cluster.get(kind, self.namespace, "-".join(filter(None, [self.name, suffix])))

    def pods(self, component=None):
        selector = f"breakeven.dev/model={self.name}"
        if component:
            selector += f",app.kubernetes.io/component={component}"
        return self.cluster.list(POD, self.namespace, selector)

    def lifetimes(self, component=None):
        """This changes if any pod is replaced or restarts."""
        return {
            pod["metadata"]["uid"]: [
                each["restartCount"] for each in pod["status"].get("containerStatuses", [])
            ]
            for pod in self.pods(component)
        }

    def events(self):
        about = f"involvedObject.kind=ServedModel,involvedObject.name={self.name}"
        reply = self.cluster.http.get(EVENT.path(self.namespace), params={"fieldSelector": about})
        return reply.json()["items"]

    @property
    def status(self):
        """It raises, as `eventually` expects, until the status describes the latest spec."""
        body = self.child(SERVED_MODEL)
        assert body["status"]["observedGeneration"] == body["metadata"]["generation"]
        return body["status"]

    def wait_for(self, kind, reason, seconds=90, *, saying=""):
        """The condition of this type, once it gives this reason."""

        def check():
            condition = {each["type"]: each for each in self.status["conditions"]}[kind]
            assert condition["reason"] == reason, self.status["conditions"]
            assert saying in condition["message"], condition
            return condition

        return eventually(check, seconds)

    def settle(self, seconds=90):
        self.wait_for("Progressing", "Complete", seconds)
        eventually(lambda: not any("deletionTimestamp" in p["metadata"] for p in self.pods()))
        return self
