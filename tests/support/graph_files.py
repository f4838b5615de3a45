"""A small graph file in MindSpore 2.10's form: one layer, a masked softmax, a loss and a Momentum update."""

from pathlib import Path

MATRIX, SCALAR = "<Tensor[Float32], (2, 2)>", "<Tensor[Float32], ()>"
PARAMETERS = f"""\
# IR entry: @kernel_graph0
# Params:
%para1_fc.weight: <Ref[Tensor[Float32]], (2, 2), ref_key=fc.weight>  :  has_default  :  IsWeight: true
%para2_x: {MATRIX} : [2, 2]  :  IsWeight: false
%para3_speed.fc.weight: <Ref[Tensor[Float32]], (2, 2), ref_key=speed.fc.weight>  :  has_default  :  IsWeight: true
%para4_rate: <Ref[Tensor[Float32]], (), ref_key=rate>  :  has_default  :  IsWeight: true
%para5_frozen: <Ref[Tensor[Float32]], (2, 2), ref_key=frozen>  :  has_default  :  IsWeight: true

subgraph @kernel_graph0() {{"""
MASK = "Tensor(shape=[2, 2], dtype=Float32, value=\n[[0, -inf]\n [0, 0]])"
# The graph's own numbers are out of order on purpose: files count the operators of a scope as they are listed.
OPERATORS = [
    ("Load", "%para1_fc.weight, UMonad[U]", MATRIX, "Default/Load-op0"),
    ("PrimFunc_MatMul", "%para2_x, %0, Bool(0), Bool(1)", MATRIX, "Default/fc-Dense/MatMul-op0"),
    ("PrimFunc_Add", f"{MASK}, %1", MATRIX, "Default/Add-op1"),
    ("PrimFunc_Softmax", "%2, (I64(-1), I64(0))", MATRIX, "Default/Softmax-op0"),
    ("PrimFunc_Add", "%3, %para5_frozen", MATRIX, "Default/Add-op0"),
    ("PrimFunc_ReduceMean", "%4, (I64(0), I64(1)), Bool(0)", SCALAR, "Default/ReduceMean-op0"),
    ("PrimFunc_Mul", "%3, %3", MATRIX, "Expand/_SoftmaxBackward/Mul-op0"),
    ("PrimFunc_MatMul", "%6, %para2_x, Bool(1), Bool(0)", MATRIX, "Gradients/Default/Grad_MatMul/MatMul-op3"),
    ("ApplyMomentum", "%para1_fc.weight, %para3_speed.fc.weight, %para4_rate, %7", MATRIX, "Default/ApplyMomentum-op0"),
    ("Depend", "%5, %8", SCALAR, "Default/Depend-op0"),
    ("MakeTuple", "%9", "<Tuple[Tensor[Float32]], TupleShape(())>", "Default/MakeTuple-op0"),
]
NODES = [
    *("MatMul.Default_fc-Dense_MatMul-op0", "Add.Default_Add-op0", "Softmax.Default_Softmax-op0"),
    *("Add.Default_Add-op1", "ReduceMean.Default_ReduceMean-op0", "Mul.Expand__SoftmaxBackward_Mul-op0"),
    *("MatMul.Gradients_Default_Grad_MatMul_MatMul-op0", "ApplyMomentum.Default_ApplyMomentum-op0"),
]
"""The type and name that files give the operators that run."""


def graph_text():
    lines = [PARAMETERS]
    for number, (op_type, arguments, result, name) in enumerate(OPERATORS):
        lines += [
            f"  %{number}(equiv[CNode]{number}) = {op_type}({arguments}) primitive_attrs: {{names: (x, y)}}",
            f"      : ({MATRIX}) -> ({result})",
            f"      # Fullname with scope: ({name})",
            "      # In file /job/model.py:30~60, 4~19/    def construct(self, x):/",
            f"      # In file /job/model.py:{40 + number}, 8~21/        x = self.layer(x) / 2/",
            "      # In file /env/lib/python3.11/site-packages/mindspore/nn/layer/basic.py:807, 12~39/ return op(x)/",
        ]
    return "\n".join([*lines, "  Return(%10)", "      # Fullname with scope: (Default/Return-op0)", "}", ""])


def write_graph(root, text=None, rank=0, graph=0):
    path = Path(root) / f"rank_{rank}" / "graphs" / f"ms_output_trace_code_graph_{graph}.ir"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((graph_text() if text is None else text).encode())
    return path
