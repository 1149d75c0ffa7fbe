// RUN: not tilec opt %s 2>&1 | filecheck %s

// CHECK: error: tile.atomic: with `copies` there are no old values
func.func @old_value(%h: !tile.tensor<i64[8]>) attributes {names = ["h"]} {
  %c1 = tile.constant value="1" : i64
  tile.stage label="old_value" warps=1 {
    %old = tile.atomic %h, %c1 starts(%c1) steps(%c1) kind="add" copies=2 axes=[-1] : i64
    tile.store %h, %old starts(%c1) steps(%c1) axes=[-1]
  }
  func.return
}
// -----
// CHECK: error: sm.private_copies: the copies must divide a warp
func.func @three_copies() attributes {names = []} {
  tile.stage label="three_copies" warps=1 {
    %own = sm.private_copies kind="add" : !sm.shared<i32[8, 3]>
  }
  func.return
}
// -----
// CHECK: error: sm.private_atomic: the copies must have the tensor's type and axes
func.func @other_type(%h: !tile.tensor<i64[8]>) attributes {names = ["h"]} {
  %c1 = tile.constant value="1" : i64
  tile.stage label="other_type" warps=1 {
    %own = sm.private_copies kind="add" : !sm.shared<i32[8, 2]>
    sm.private_atomic %own, %h, %c1 starts(%c1) steps(%c1) axes=[-1]
  }
  func.return
}
