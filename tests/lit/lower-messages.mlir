// RUN: tilec opt %s -p lower-messages | filecheck %s
// RUN: tilec opt %s -p lower-messages,simplify | filecheck %s --check-prefix FOLDED

// A record of 6 words: the message's number, the tile's length, and its four elements.
// CHECK-LABEL:   func.func @printing(
// CHECK:         %[[REPORT:\w+]] = tile.temp label="report" : !tile.tensor<i64[262147]
// CHECK:         tile.message %[[REPORT]] text="\C2\AB x \C2\BB\0A {}" types="f16" ranks=[1]
// CHECK:         %[[LENGTH:\w+]] = tile.map max(
// CHECK:         %[[HEAD:\w+]] = tile.map add(
// CHECK:         %[[ELEMENTS:\w+]] = tile.map mul(%{{\w+}}, %[[LENGTH]]) : i64
// CHECK:         tile.map bitcast({{.*}}) : !tile.tile<u16[4]>
// CHECK:         %[[WORDS:\w+]] = tile.map add(%[[HEAD]], %[[ELEMENTS]])
// CHECK:         tile.atomic %[[REPORT]], %[[WORDS]] {{.*}} kind="add"
// CHECK-COUNT-3: tile.store %[[REPORT]]
// CHECK-NOT:     tile.print
// FOLDED-LABEL:  func.func @printing(
// FOLDED:        %[[WORDS:\w+]] = tile.constant value="6"
// FOLDED:        %[[REPORT:\w+]] = tile.temp label="report"
// FOLDED:        tile.atomic %[[REPORT]], %[[WORDS]] {{.*}} kind="add"
func.func @printing(%x: !tile.tensor<f16[4]>) attributes {names = ["x"]} {
  tile.stage label="printing" {
    %c0 = tile.constant value="0" : i64
    %c1 = tile.constant value="1" : i64
    %zero_f16 = tile.constant value="0.0" : f16
    %x_tile = tile.load %x, %zero_f16 starts(%c0) steps(%c1) axes=[0] : !tile.tile<f16[4]>
    tile.print values(%x_tile) format="\C2\AB x \C2\BB\0A {}"
  }
  func.return
}

// -----

// With nothing to print there is no log. The loop also ends once an `assert` has failed.
// CHECK-LABEL: func.func @asserting(
// CHECK:       %[[REPORT:\w+]] = tile.temp label="report" : !tile.tensor<i64[3]
// CHECK:       tile.message %[[REPORT]] text="too many"
// CHECK:       scf.while
// CHECK:       tile.atomic %[[REPORT]], {{.*}} kind="min"
// CHECK:       scf.condition
// CHECK:       scf.if
// CHECK:       tile.atomic %[[REPORT]], {{.*}} kind="min"
// CHECK-NOT:   tile.assert
func.func @asserting(%x: !tile.tensor<i32["N"]>, %y: !tile.tensor<i64[]>, %N: i64) attributes {names = ["x", "y", "N"]} {
  tile.stage label="asserting" {
    %c0 = tile.constant value="0" : i64
    %i = scf.while (%i_1 = %c0) : (i64) -> i64 {
      %c1 = tile.constant value="1" : i64
      %zero_i32 = tile.constant value="0" : i32
      %x_item = tile.load %x, %zero_i32 starts(%i_1) steps(%c1) axes=[-1] : i32
      %0 = tile.map ge(%x_item, %zero_i32) : i1
      scf.condition(%0) %i_1 : i64
    } do {
    ^bb0(%i_2: i64):
      %1 = tile.map lt(%i_2, %N) : i1
      tile.assert %1 message="too many"
      %c1_1 = tile.constant value="1" : i64
      %i_3 = tile.map add(%i_2, %c1_1) : i64
      scf.yield %i_3 : i64
    }
    tile.store %y, %i axes=[]
  }
  func.return
}

// -----

// A kernel with no message gets no report.
// CHECK-LABEL: func.func @silent(
// CHECK-NOT:   tile.temp
func.func @silent(%y: !tile.tensor<i32[]>) attributes {names = ["y"]} {
  tile.stage label="silent" {
    %one_i32 = tile.constant value="1" : i32
    tile.store %y, %one_i32 axes=[]
  }
  func.return
}
