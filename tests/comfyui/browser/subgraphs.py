"""Seeded workflows that promote an old node's widgets in every way that a frontend has saved, with the values due.

The innermost graph holds one or two copies of the old node, each before a sampler. Every graph around it holds one or
two instances of the next. A widget is promoted through some of these levels, and the outermost value counts.
"""

import itertools
from dataclasses import dataclass
from random import Random
from uuid import UUID

MODES = ["disabled", "auto", "sageattn_qk_int8_pv_fp16_cuda"]
SAGE = {"sage_attention": MODES, "allow_compile": [False, True]}
WIDGETS = {  # by node type, in saved order: the values to choose from
    "H3SLAAttention": {
        "sparsity_ratio": [0.5, 0.625, 0.75, 0.85],
        "block_size": ["32", "64", "128"],
        "min_seq_len": [0, 2048, 3000, 4096],
        "dense_last_steps": [0, 1, 2],
        "protect_audio": [False, True],
        "enabled": [True, True, False],
    },
    "PatchSageAttentionDM": SAGE,
    "PathchSageAttentionKJ": SAGE,  # the only one that the server has
    "DiffusionModelLoaderKJ": {
        "ckpt_name": ["a.safetensors", "b.safetensors"],
        "weight_dtype": ["default", "fp8_e5m2"],
        "patch_cublaslinear": [False],
        "sage_attention": MODES[1:],
    },
    "OtherPacksLora": {"strength": [0.25, 0.5]},
    "KSampler": {"seed": [1], "control_after_generate": ["fixed"], "steps": [4, 8, 20, 30], "cfg": [1.5, 3, 4.5]},
}
OLD_TYPES = ["H3SLAAttention"] * 3 + ["PatchSageAttentionDM", "PathchSageAttentionKJ", "DiffusionModelLoaderKJ"]
PRIMITIVES = {"INT": "PrimitiveInt", "BOOLEAN": "PrimitiveBoolean", "FLOAT": "PrimitiveFloat"}


@dataclass
class Promoted:
    """One widget, or several that share an input, as far as it has been promoted."""

    reads: list  # the (node id, widget)s in the innermost graph that get its value
    choices: list
    name: str  # on the nodes of the current graph
    nodes: list  # which have it, in the current graph
    proxy_name: str  # by which a proxy in the next graph would name it
    has_socket: bool = True
    paths: tuple = ((),)  # from those nodes to the innermost graph

    @property
    def kind(self):
        return {bool: "BOOLEAN", int: "INT", float: "FLOAT", str: "COMBO"}[type(self.choices[0])]


class Builder:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.ids = itertools.count(1)
        self.old_type = random.choice(OLD_TYPES)
        self.is_old_save = random.random() < 0.6  # with proxyWidgets
        self.values = {}  # by (instance ids from the outside in, node id, widget)
        self.pairs = []  # the ids of each old node and of its sampler
        self.paths = [()]
        graphs = [self.graph() for _ in range(random.choice([1, 2, 2, 2, 3, 3, 4]))]
        promoted = self.fill_innermost(graphs[0], is_root=len(graphs) == 1)
        for inner, outer in itertools.pairwise(graphs):
            promoted = self.wrap(inner, outer, promoted, is_root=outer is graphs[-1])
        self.feed(graphs[-1], promoted)
        root, last = graphs.pop(), next(self.ids)
        for graph in graphs:
            graph["state"] = {"lastNodeId": last, "lastLinkId": last, "lastGroupId": 0, "lastRerouteId": 0}
        self.workflow = {"id": root["id"], "version": 0.4, "last_node_id": last, "last_link_id": last}
        self.workflow |= {"nodes": root["nodes"], "links": [list(link.values()) for link in root["links"]]}
        self.workflow |= {"definitions": {"subgraphs": graphs}}

    def uses(self):
        """For each run of a sampler: the old node's values, and the sampler's."""

        def values(path, node_id, node_type):
            return {name: self.values[path, node_id, name] for name in WIDGETS[node_type]}

        return [
            (values(path, old, self.old_type), values(path, sampler, "KSampler"))
            for path in self.paths
            for old, sampler in self.pairs
        ]

    def uuid(self):
        return str(UUID(int=self.random.getrandbits(128), version=4))

    def graph(self):
        graph = {"id": self.uuid(), "name": "Inner", "version": 1, "revision": 0, "nodes": [], "links": []}
        graph |= {"inputNode": {"id": -10, "bounding": [-300, 0, 120, 60]}, "inputs": [], "outputs": []}
        return graph | {"outputNode": {"id": -20, "bounding": [3000, 0, 120, 60]}}

    def node(self, graph, node_type, values, output="MODEL"):
        count = len(graph["nodes"])
        node = {"id": next(self.ids), "type": node_type, "pos": [400 * (count % 4), 500 * (count // 4)]}
        node |= {"size": [300, 200], "flags": {}, "order": count, "mode": 0, "inputs": [], "properties": {}}
        node |= {"outputs": [{"name": output, "type": output, "links": []}] if output else [], "widgets_values": values}
        graph["nodes"].append(node)
        return node

    def input(self, graph, name, kind):
        graph["inputs"].append({"id": self.uuid(), "name": name, "type": kind, "linkIds": []})
        return len(graph["inputs"]) - 1

    def connect(self, graph, origin, target, name, kind="MODEL"):
        """`origin` is a node, or the slot of one of the subgraph's inputs."""
        link_id, is_slot = next(self.ids), isinstance(origin, int)
        (graph["inputs"][origin]["linkIds"] if is_slot else origin["outputs"][0]["links"]).append(link_id)
        socket = next((socket for socket in target["inputs"] if socket["name"] == name), None)
        if socket is None:
            socket = {"name": name, "type": kind} | ({} if kind == "MODEL" else {"widget": {"name": name}})
            target["inputs"].append(socket)
        socket["link"] = link_id
        link = {"id": link_id, "origin_id": -10 if is_slot else origin["id"], "origin_slot": origin if is_slot else 0}
        link |= {"target_id": target["id"], "target_slot": target["inputs"].index(socket), "type": kind}
        graph["links"].append(link)

    def model_source(self, graph, is_root):
        if is_root:
            return self.node(graph, "UNETLoader", ["model.safetensors", "default"])
        return self.input(graph, "model", "MODEL")

    def fill_innermost(self, graph, is_root):
        random, model, promoted = self.random, self.model_source(graph, is_root), []

        def add(node_type, count):
            values = {name: random.choice(choices) for name, choices in WIDGETS[node_type].items()}
            nodes = [self.node(graph, node_type, list(values.values())) for _ in range(count)]
            for name, choices in WIDGETS[node_type].items():
                self.values |= {((), node["id"], name): values[name] for node in nodes}
                for sharing in [nodes] if random.random() < 0.5 else [[node] for node in nodes]:
                    if len(choices) > 1 and random.random() < 0.55:
                        promoted.append(
                            Promoted([(node["id"], name) for node in sharing], choices, name, sharing, name)
                        )
            return nodes

        if random.random() < 0.25:
            (lora,) = add("OtherPacksLora", 1)
            self.connect(graph, model, lora, "model")
            model = lora
        count = random.choice([1, 1, 2])
        for old, sampler in zip(add(self.old_type, count), add("KSampler", count), strict=True):
            if "Loader" not in self.old_type:
                self.connect(graph, model, old, "model")
            self.connect(graph, old, sampler, "model")
            sampler["widgets_values"] += ["euler", "simple", 1]
            self.pairs.append((old["id"], sampler["id"]))
        return promoted

    def give(self, widget, value, instance=None):
        for path, (node_id, name) in itertools.product(widget.paths, widget.reads):
            self.values[(instance["id"], *path) if instance else path, node_id, name] = value

    def feed(self, graph, promoted):
        """Links some of the widgets to a primitive. Returns what can be promoted further: the others, and those."""
        further = []
        for widget in promoted:
            # Frontends themselves ignore a PrimitiveNode that feeds an installed node through an instance.
            is_missing = self.old_type != "PathchSageAttentionKJ" and widget.reads[0][1] in WIDGETS[self.old_type]
            kinds = [PRIMITIVES.get(widget.kind), "PrimitiveNode" if is_missing or widget.paths == ((),) else None]
            if widget.has_socket and self.random.random() < 0.2 and (kind := self.random.choice(kinds)):
                value = self.random.choice(widget.choices)
                primitive = self.node(graph, kind, [value, "fixed"], widget.kind)
                if kind == "PrimitiveNode":
                    primitive["outputs"][0]["widget"] = {"name": widget.name}
                for node in widget.nodes:
                    self.connect(graph, primitive, node, widget.name, widget.kind)
                self.give(widget, value)
                if kind == "PrimitiveNode":
                    continue  # it has no socket to promote
                widget = Promoted(widget.reads, widget.choices, "value", [primitive], "value", paths=widget.paths)
            further.append(widget)
        return further

    def saved_value(self, widget, is_proxy):
        """Older frontends save null for a proxy. Frontend 1.62 loads that as the value, so other nodes get none."""
        may_be_null = is_proxy and widget.nodes[0]["type"] == self.old_type
        return None if may_be_null and self.random.random() < 0.4 else self.random.choice(widget.choices)

    def wrap(self, inner, outer, promoted, is_root):
        """Puts instances of `inner` into `outer`. Returns their widgets that go on to be promoted or fed."""
        random, shown = self.random, []
        for widget in random.sample(promoted := self.feed(inner, promoted), len(promoted)):
            first = widget.nodes[0]
            way = random.choice(["input", "linked proxy", "proxy", "proxy"]) if self.is_old_save else "input"
            if len(widget.nodes) == 1 and (way == "proxy" or not widget.has_socket):
                if widget.proxy_name.count(":") < 2:  # frontends themselves lose a deeper one
                    shown.append((widget, None, [str(first["id"]), widget.proxy_name]))
            elif widget.has_socket:
                name = f"{widget.name}_{len(inner['inputs'])}"
                slot = self.input(inner, name, widget.kind)
                for node in widget.nodes:
                    self.connect(inner, slot, node, widget.name, widget.kind)
                shown.append((widget, name, [str(first["id"]), widget.name] if way == "linked proxy" else ["-1", name]))
        shown.sort(key=lambda each: each[1] is None)  # as frontends list them

        model, further, earlier = self.model_source(outer, is_root), [], dict(self.values)
        self.values, paths, self.paths = {}, self.paths, []
        for _ in range(random.choice([1, 1, 2])):
            is_unset = self.is_old_save and random.random() < 0.35
            values = [self.saved_value(widget, is_proxy=not name) for widget, name, _ in shown]
            instance = self.node(outer, inner["id"], [] if is_unset else values, output=None)
            proxies = [entry for *_, entry in shown]
            instance["properties"] = {"proxyWidgets": proxies} if self.is_old_save else {"previewExposures": []}
            self.connect(outer, model, instance, "model")
            self.paths += [(instance["id"], *path) for path in paths]
            self.values |= {((instance["id"], *path), *rest): value for (path, *rest), value in earlier.items()}
            for (widget, name, entry), value in zip(shown, values, strict=True):
                if name:
                    instance["inputs"].append(
                        {"name": name, "type": widget.kind, "widget": {"name": name}, "link": None}
                    )
                if value is not None and not is_unset:
                    self.give(widget, value, instance)
                if random.random() < 0.6:
                    own_paths = tuple((instance["id"], *path) for path in widget.paths)
                    proxy_name = name or ": ".join(entry)
                    further.append(
                        Promoted(widget.reads, widget.choices, name, [instance], proxy_name, bool(name), own_paths)
                    )
        return further
