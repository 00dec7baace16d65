version: "1.0"
name: late-fee
description: "Works out the fee for a late book"
tool_name: money.fees.late_fee
