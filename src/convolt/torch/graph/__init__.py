"""The graph pass: one rewrite of a graph that TorchDynamo captured, reached from `fuse` and from `torch.compile`.

preparation   frees what needs only a tensor's shape, such as a mask, from the tensor
partition     cuts the graph into regions that convolt can run whole, and leaves the rest as it is
translation   says what each node is in `convolt.graph`'s operators; `formulas` learns elementwise ones from PyTorch
region        compiles a region for the shapes that it meets, runs it, and stands in autograd's graph
inductor      the same regions as operators, so that Inductor can compile what lies between them
"""
