"""The intermediate representation: types, the op graph, and scalar and index expressions."""
